"""What to tell a user whose download from Hugging Face has failed."""

from http import HTTPStatus

_DENIED = {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}


def why_not_downloaded(repository: str, error: BaseException) -> str:
    """A sentence that says what to do if access was denied, and otherwise gives the library's own first line."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    if {getattr(response, "status_code", None) for response in responses} & _DENIED:
        return (
            "Access was denied, so the repository is gated, private or misspelt. Accept its terms at "
            f"https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN, and try again."
        )
    cause = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {cause.rstrip('.')}."
