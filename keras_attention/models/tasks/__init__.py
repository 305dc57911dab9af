"""Models for a task: a backbone, and a small head that reads its states."""
