"""Context that is sent to the model with the conversation, and compaction of long sessions."""
