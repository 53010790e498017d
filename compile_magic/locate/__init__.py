"""``--locate``: from a wrong answer or a failed compile to the line."""
