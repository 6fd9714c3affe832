"""Upload the last commit's variants, card, wheel and sdist to the Hub repository in build.toml."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from .build import ROOT, BuildError
from .release import Release, assemble

KIND = "kernel"
OWNED = ("build/", "dist/", "benchmarks/")  # On the branch, these hold the release and no more.


def branch_head(api: HfApi, release: Release) -> str | None:
    try:
        branches = api.list_repo_refs(release.repo_id, repo_type=KIND).branches
    except RepositoryNotFoundError:
        return None
    return next((b.target_commit for b in branches if b.name == release.branch), None)


def stale_files(api: HfApi, release: Release, head: str | None) -> list[str]:
    if head is None:
        return []
    tree = api.list_repo_tree(release.repo_id, recursive=True, revision=head, repo_type=KIND)
    paths = [entry.path for entry in tree if isinstance(entry, RepoFile)]
    return sorted(path for path in paths if path.startswith(OWNED) and path not in release.files)


def upload(api: HfApi, release: Release) -> list[str]:
    """Returns what it removed. Every step may be repeated, and the branch changes in one commit."""
    repo_id, branch, commit, files = release
    api.create_repo(repo_id, repo_type=KIND, exist_ok=True)
    api.create_branch(repo_id, branch=branch, repo_type=KIND, exist_ok=True)
    head = branch_head(api, release)
    stale, message = stale_files(api, release, head), f"Publish {commit}"
    operations = [
        *(CommitOperationDelete(path) for path in stale),
        *(CommitOperationAdd(path, content) for path, content in files.items()),
    ]
    api.create_commit(
        repo_id,
        operations,  # type: ignore[arg-type]
        commit_message=message,
        repo_type=KIND,
        revision=branch,
        parent_commit=head,
    )
    card = CommitOperationAdd("README.md", files["README.md"])
    api.create_commit(repo_id, [card], commit_message=message, repo_type=KIND)
    return stale


def summary(release: Release) -> str:
    places = ["/".join(path.split("/")[:2]) for path in release.files]
    counts = {place: places.count(place) for place in sorted(places)}
    lines = [f"  {place}" + (f" ({n} files)" if n > 1 else "") for place, n in counts.items()]
    return "\n".join([f"Commit {release.commit} for {release.repo_id}@{release.branch}:", *lines])


def publish(prebuilt: Path | None, dry_run: bool) -> None:
    if int(huggingface_hub.__version__.partition(".")[0]) < 2:
        raise BuildError(f"this needs huggingface_hub 2, found {huggingface_hub.__version__}")
    if not (dry_run or huggingface_hub.get_token()):
        raise BuildError("there is no Hub token: set HF_TOKEN, or run `hf auth login`")
    release, api = assemble(ROOT, prebuilt), HfApi()
    print(summary(release), flush=True)
    if dry_run:
        rehearse(api, release)
        return
    try:
        removed = upload(api, release)
    except Exception as error:  # The HTTP library's own errors have no common base with the Hub's.
        raise BuildError(f"the upload stopped: {error}\n{advice(error)}") from None
    print(*(f"Removed {path}" for path in removed), "Published.", sep="\n")


def rehearse(api: HfApi, release: Release) -> None:
    try:
        for path in stale_files(api, release, branch_head(api, release)):
            print(f"Would remove {path}")
    except Exception as error:
        print(f"Could not ask the Hub which files are stale: {error}")
    print("Dry run: nothing was uploaded.")


def advice(error: Exception) -> str:
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
        return "The token must have write access, and its owner approval to publish kernels."
    return "Run this again to finish it."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.publish", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="build and check; upload nothing")
    parser.add_argument(
        "--variants", type=Path, help="kernel-builder's, to upload in place of those built here"
    )
    options = parser.parse_args()
    try:
        publish(options.variants, options.dry_run)
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
