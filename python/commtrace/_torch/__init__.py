"""The adapters for torch. Nothing here is imported until the job has imported torch."""
