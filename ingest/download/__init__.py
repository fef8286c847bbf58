"""Feed locations, the HTTP client, the download cache, and the sensor APIs."""
