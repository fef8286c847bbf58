"""Alerts: tracking the rules from issue to issue, the advisory text, its dispatch, and the CAP feed."""
