"""The monitor store: each feed's history on disk, and the merged, quality-controlled readings of an issue time."""

from smokecal.ingest.store.merge import build_file_observations
from smokecal.ingest.store.monitor_store import MonitorStore

__all__ = ["MonitorStore", "build_file_observations"]
