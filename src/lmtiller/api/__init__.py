"""The verbs. Each joins loading, a job and its report."""
