"""The benchmark runner: builds tasks, runs methods on them, and scores them with the target labels."""
