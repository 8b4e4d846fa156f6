"""The inline chat, which prints finished blocks to the scrollback and redraws only the tail."""
