"""One reader for each grid file format. Each returns a GridSource."""
