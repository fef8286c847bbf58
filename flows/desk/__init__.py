"""The forecaster's desk: a local web application for reviewing, editing and approving an issue."""
