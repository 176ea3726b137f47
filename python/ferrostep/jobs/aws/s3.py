"""Objects and key prefixes in S3."""

import dataclasses
from pathlib import Path
from typing import Any

from ..request.rules import S3_SCHEME
from .clients import aws_errors, error_code


@dataclasses.dataclass(frozen=True)
class S3Location:
    """An object or a key prefix in S3. Its methods mirror those of `LocalLocation`."""

    client: Any
    bucket: str
    key: str
    listed_size: int | None = dataclasses.field(default=None, compare=False)

    @property
    def uri(self) -> str:
        """The URI."""
        return f"{S3_SCHEME}{self.bucket}/{self.key}"

    @property
    def _folder(self) -> str:
        return self.key.removesuffix("/") + "/" if self.key else ""

    def child(self, name: str) -> "S3Location":
        """The location of a relative name inside this folder."""
        return S3Location(self.client, self.bucket, self._folder + name)

    def size(self) -> int:
        """The bytes in this object."""
        if self.listed_size is not None:
            return self.listed_size
        with aws_errors(self.uri):
            return int(self.client.head_object(Bucket=self.bucket, Key=self.key)["ContentLength"])

    def is_file(self) -> bool:
        """Whether an object has exactly this key."""
        if self.key == self._folder:
            return False
        try:
            self.size()
        except OSError as error:
            if error_code(error) != "404":
                raise
            return False
        return True

    def contents(self) -> dict[str, "S3Location"]:
        """Every object below this folder, by relative name."""
        return {item.key.removeprefix(self._folder): item for item in self._list(self._folder)}

    def matches(self) -> dict[str, "S3Location"]:
        """Every object whose key starts with this one: ``train`` also matches ``train2/a``."""
        parent = self.key[: self.key.rfind("/") + 1]
        found: dict[str, S3Location] = {}
        for item in self._list(self.key):
            base = self._folder if item.key.startswith(self._folder) else parent
            name = item.key.removeprefix(base)
            if found.setdefault(name, item) is not item:
                raise ValueError(f"{found[name].uri} and {item.uri} would both become {name!r}")
        return found

    def download(self, target: Path) -> None:
        """Copy this object to `target`."""
        with aws_errors(self.uri):
            self.client.download_file(self.bucket, self.key, str(target))

    def upload(self, source: Path) -> None:
        """Replace this object by a copy of `source`."""
        # upload_file reopens the path for each part, and would mix two versions of a checkpoint.
        with source.open("rb") as file, aws_errors(self.uri):
            self.client.upload_fileobj(file, self.bucket, self.key)

    def make_folder(self) -> None:
        """Do nothing, for S3 has no folders."""

    def delete(self) -> None:
        """Remove this object if it exists."""
        with aws_errors(self.uri):
            self.client.delete_object(Bucket=self.bucket, Key=self.key)

    def _list(self, prefix: str) -> list["S3Location"]:
        with aws_errors(self.uri):
            paginator = self.client.get_paginator("list_objects_v2")
            return [
                S3Location(self.client, self.bucket, item["Key"], item["Size"])
                for page in paginator.paginate(Bucket=self.bucket, Prefix=prefix)
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")  # The console's markers for folders.
            ]
