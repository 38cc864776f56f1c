"""What people read: progress, tables and the timeline page. Outside text stays text in all of them."""
