"""The public page and the embeddable card: single HTML files that hold their data, styles and scripts."""
