"""The Agent Client Protocol (ACP) server, through which editors control segue."""
