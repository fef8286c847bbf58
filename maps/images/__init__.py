"""Rendering of the PNG maps, the animation and the printable PDF outlook."""
