"""The files that `from_pretrained` needs beside the weights."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdml_client.job import Job


def attachment_of(job: "Job") -> bytes | None:
    """They are stored with the job, so that any machine that fetches the model can write them."""
    config: Any = getattr(job.model, "config", None)
    return config.to_json_string().encode() if hasattr(config, "to_json_string") else None
