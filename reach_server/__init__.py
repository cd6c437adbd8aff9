"""The Reach gateway. Its public surface is the `reach` command, the configuration and the proto."""
