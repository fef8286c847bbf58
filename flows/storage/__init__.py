"""The output directory: its lock, issues, decisions and record. No module here imports a job."""
