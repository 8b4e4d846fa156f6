"""The full-screen Textual app, which runs several sessions concurrently."""
