"""Chats with thought and tools: what the template is given, and the constraint that the answer follows."""
