"""The front doors. They translate, and never decide."""
