"""Writers of data files: NetCDF, CSV and GIS formats."""
