"""What runs on the nodes. Every import here is paid on every rank."""
