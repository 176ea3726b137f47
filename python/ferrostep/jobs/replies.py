"""What local runs and SageMaker both answer with."""

from datetime import datetime
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Status = Literal["InProgress", "Completed", "Failed", "Stopping", "Stopped", "Deleting"]


class LogLine(NamedTuple):
    """One line of a job's output, and the host that printed it."""

    host: str
    text: str

    def __str__(self) -> str:
        return f"{self.host} | {self.text}"


class Transition(TypedDict):
    """A secondary status that a job has been in."""

    Status: str
    StatusMessage: str
    StartTime: datetime
    EndTime: NotRequired[datetime]


class Metric(TypedDict):
    """The last value that a metric definition matched."""

    MetricName: str
    Value: float
    Timestamp: datetime


class Summary(TypedDict):
    """A job in a list of jobs."""

    TrainingJobName: str
    TrainingJobArn: str
    TrainingJobStatus: Status
    SecondaryStatus: str
    CreationTime: datetime
    LastModifiedTime: datetime
    TrainingEndTime: NotRequired[datetime]


class Description(Summary, total=False):
    """The main members of DescribeTrainingJob's reply, which repeats most of the request too."""

    AlgorithmSpecification: dict[str, Any]
    CheckpointConfig: dict[str, str]
    Environment: dict[str, str]
    FailureReason: str
    FinalMetricDataList: list[Metric]
    HyperParameters: dict[str, str]
    InputDataConfig: list[dict[str, Any]]
    ModelArtifacts: dict[Literal["S3ModelArtifacts"], str]
    OutputDataConfig: dict[str, str]
    ResourceConfig: dict[str, Any]
    RoleArn: str
    SecondaryStatusTransitions: list[Transition]
    StoppingCondition: dict[str, int]
    TrainingStartTime: datetime
    TrainingTimeInSeconds: int
