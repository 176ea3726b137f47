"""Finds, without a call, what AWS is documented to refuse though a local run may accept it."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from ..container import DEFAULT_BASE, SYNCED_FOLDERS
from ..image import trainer_faults, uses_trainer
from ..request.rules import FILE_SCHEME, S3_SCHEME, Members, channels_of, repeats, uris_in
from ..request.schema import RequestError
from ..request.script import SOURCE, setting, toolkit_faults, uses_toolkit

PLACEHOLDER_ROLE = "arn:aws:iam::000000000000:role/local"

_ECR_IMAGE = re.compile(r"(\d{12}\.dkr[.-]ecr(-fips)?\.[a-z0-9.-]+|public\.ecr\.aws)/.+")
# Families that are not named in either pattern are left for AWS to judge.
_EBS_ONLY = re.compile(r"ml\.([cmrt]\d+[a-ce-z]*|p2|p3)\.")
_OWN_DISKS = re.compile(r"ml\.([a-z]+\d+[a-z]*d[a-z]*|g5|g6e?|p5[a-z]*|trn1n?|i3en)\.")
_PROFILING_MILLISECONDS = (100, 200, 500, 1000, 5000, 60000)


def plan_sagemaker(request: Members) -> dict[str, Any]:
    """The arguments that `submit` sends, or RequestError with every reason to refuse them."""
    faults = [
        *_storage_faults(request),
        *_image_faults(request),
        *(trainer_faults(request) if uses_trainer(request) else _script_faults(request)),
        *_instance_faults(request),
        *_preference_faults(request.get("ResourceConfig", {})),
        *_group_faults(request),
        *_service_faults(request),
    ]
    if faults:
        raise RequestError(faults, "this job cannot run on SageMaker")
    if uses_trainer(request) and (moved := dict(_moved_folders(request))):
        return {**request, "Environment": request.get("Environment", {}) | moved}
    return dict(request)


def _moved_folders(request: Members) -> Iterator[tuple[str, str]]:
    for synced in SYNCED_FOLDERS:
        if synced.member in request:
            path = synced.local_path(request)
            if posixpath.normpath(path) != f"{DEFAULT_BASE}/{synced.default}":
                yield synced.variable, path


def _storage_faults(request: Members) -> Iterator[str]:
    for path, uri in uris_in(request):
        if uri.startswith(FILE_SCHEME):
            yield f"{path}: SageMaker cannot reach {uri}; use an s3:// location"
    output = request["OutputDataConfig"]
    if output.get("KmsKeyId") and re.match(r"s3://[^/]+--x-s3(/|$)", output["S3OutputPath"]):
        yield "OutputDataConfig.KmsKeyId: cannot be used with an S3 Express One Zone bucket"
    for path, channel in channels_of(request):
        access = channel["DataSource"].get("S3DataSource", {}).get("ModelAccessConfig")
        if access and not access["AcceptEula"]:
            yield f"{path}.DataSource.S3DataSource.ModelAccessConfig.AcceptEula: must be true"


def _image_faults(request: Members) -> Iterator[str]:
    algorithm = request.get("AlgorithmSpecification", {})
    image = algorithm.get("TrainingImage")
    if algorithm.get("TrainingImageConfig", {}).get("TrainingRepositoryAccessMode") == "Vpc":
        if "VpcConfig" not in request:
            yield "VpcConfig: is required to reach a private registry in Vpc access mode"
    elif image is not None and not _ECR_IMAGE.fullmatch(image):
        yield (
            f"AlgorithmSpecification.TrainingImage: {image!r} is not in Amazon ECR; push it to"
            " ACCOUNT.dkr.ecr.REGION.amazonaws.com, or give a TrainingImageConfig in Vpc mode"
        )


def _script_faults(request: Members) -> Iterator[str]:
    yield from toolkit_faults(request)
    source = setting(request, SOURCE)
    if not uses_toolkit(request) or not isinstance(source, str):
        return
    if source.startswith(FILE_SCHEME):
        yield (
            f"HyperParameters.{SOURCE}: SageMaker cannot reach {source}; upload the source as a"
            " .tar.gz file and give its s3:// location"
        )
    elif source.startswith(S3_SCHEME) and (source.endswith("/") or source.count("/") == 2):
        yield f"HyperParameters.{SOURCE}: on SageMaker, must be one .tar.gz file, not a folder"


def _instance_faults(request: Members) -> Iterator[str]:
    if "ServerlessJobConfig" in request:
        return
    if "AlgorithmSpecification" not in request:
        yield "AlgorithmSpecification: is required, to say what to run"
    resources = request.get("ResourceConfig", {})
    if not any(map(resources.get, ("InstanceType", "InstanceGroups", "InstancePreferences"))):
        yield "ResourceConfig: needs InstanceType, InstanceGroups or InstancePreferences"
    if "InstanceType" in resources and resources.get("InstanceCount") == 0:
        yield "ResourceConfig.InstanceCount: must be at least 1"
    machines = [resources, *resources.get("InstanceGroups", [])]
    types = [machine["InstanceType"] for machine in machines if "InstanceType" in machine]
    if not resources.get("VolumeSizeInGB") and (kind := next(filter(_EBS_ONLY.match, types), "")):
        yield f"ResourceConfig.VolumeSizeInGB: is required for {kind}, which has no disk of its own"
    if resources.get("VolumeKmsKeyId") and (kind := next(filter(_OWN_DISKS.match, types), "")):
        yield f"ResourceConfig.VolumeKmsKeyId: cannot be used with {kind}, which has its own disks"


def _preference_faults(resources: Members) -> Iterator[str]:
    path, preferences = "ResourceConfig.InstancePreferences", resources.get("InstancePreferences")
    if not preferences:
        return
    yield from repeats(preferences, path, "InstanceType")
    counted = sum(bool(preference.get("InstanceCount")) for preference in preferences)
    if 0 < counted < len(preferences):
        yield f"{path}: give InstanceCount in every preference or in none"
    elif bool(counted) == bool(resources.get("InstanceCount")):
        yield f"{path}: give InstanceCount either in the preferences or in ResourceConfig"
    if "TrainingPlanArn" in resources and any("TrainingPlanArns" in item for item in preferences):
        yield f"{path}: TrainingPlanArns cannot be combined with ResourceConfig.TrainingPlanArn"


def _group_faults(request: Members) -> Iterator[str]:
    resources = request.get("ResourceConfig", {})
    groups = resources.get("InstanceGroups", [])
    if groups and (rival := next(filter(resources.get, ("InstanceType", "InstanceCount")), "")):
        yield f"ResourceConfig.InstanceGroups: cannot be combined with {rival}"
    yield from repeats(groups, "ResourceConfig.InstanceGroups", "InstanceGroupName")
    known = {group["InstanceGroupName"] for group in groups}
    for path, channel in channels_of(request):
        for name in channel["DataSource"].get("S3DataSource", {}).get("InstanceGroupNames", []):
            if name not in known:
                yield f"{path}.DataSource.S3DataSource.InstanceGroupNames: no group is {name!r}"


def _service_faults(request: Members) -> Iterator[str]:
    if request["RoleArn"] == PLACEHOLDER_ROLE:
        yield "RoleArn: is a placeholder for local runs; give a role that SageMaker may assume"
    for member in ("DebugRuleConfigurations", "ProfilerRuleConfigurations"):
        yield from repeats(request.get(member, []), member, "RuleConfigurationName")
    interval = request.get("ProfilerConfig", {}).get("ProfilingIntervalInMilliseconds")
    if interval not in (None, *_PROFILING_MILLISECONDS):
        choices = ", ".join(map(str, _PROFILING_MILLISECONDS))
        yield f"ProfilerConfig.ProfilingIntervalInMilliseconds: must be one of {choices}"
    serverless = request.get("ServerlessJobConfig", {})
    if serverless.get("JobType") == "Evaluation" and "EvaluationType" not in serverless:
        yield "ServerlessJobConfig.EvaluationType: is required when JobType is Evaluation"
