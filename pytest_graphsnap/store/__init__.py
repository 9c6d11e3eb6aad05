"""Snapshots on disk: paths, settings, pending and obsolete files, git revisions."""
