"""Talks to AWS: SageMaker, S3 and CloudWatch Logs."""
