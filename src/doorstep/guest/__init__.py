"""What runs inside guests."""
