"""The agent: turn execution, budgets, failover, compaction, subagents and their construction."""
