"""A session for an auditor: its story, its requests, and both as text or as a page."""
