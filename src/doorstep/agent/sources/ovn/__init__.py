"""The ovn driver's source joins local interfaces with their Southbound Port_Binding rows."""
