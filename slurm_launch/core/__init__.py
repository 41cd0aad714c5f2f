"""What the client, the supervisor, the ranks and the node agents agree on. Imports nothing else of ours."""
