"""The ovn driver's source: local interfaces, joined with their Southbound Port_Binding rows."""
