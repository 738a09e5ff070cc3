"""`sft`: chats and prompts become ids with a loss mask."""
