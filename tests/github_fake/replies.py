"""The fake's state as GitHub's JSON, with every field that GitHub's description requires."""

import functools
import zlib

from github_fake.state import Pull

TIME = "2026-01-01T00:00:00Z"
TIMES = {"created_at": TIME, "updated_at": TIME}
USER_LINKS = "avatar events followers following gists html organizations received_events repos starred subscriptions"
REPOSITORY_LINKS = (
    "archive assignees blobs branches collaborators comments commits compare contents contributors deployments"
    " downloads events forks git git_commits git_refs git_tags hooks html issue_comment issue_events issues keys labels"
    " languages merges milestones notifications pulls releases ssh stargazers statuses subscribers subscription svn"
    " tags teams trees"
)


def each(names, value):
    return dict.fromkeys(names.split(), value)


def resource(url, links=""):
    number = zlib.crc32(url.encode())
    return {"id": number, "node_id": f"N{number}", "url": url} | {f"{n}_url": f"{url}/{n}" for n in links.split()}


def account(api, login, organization=False):
    kind = "Organization" if organization else "User"
    own = {"login": login, "type": kind, "gravatar_id": None, "site_admin": False}
    return resource(f"{api}/users/{login}", USER_LINKS) | own


def profile(api, login):
    blank = each("bio blog company email hireable location name", None) | {"user_view_type": "public"}
    return account(api, login) | TIMES | blank | each("followers following public_gists public_repos", 0)


@functools.cache
def repository(api, repo):
    return {
        **resource(f"{api}/repos/{repo.name}", REPOSITORY_LINKS),
        **TIMES,
        **each("description homepage language license mirror_url", None),
        **each("forks forks_count open_issues open_issues_count size stargazers_count watchers watchers_count", 0),
        **each("archived disabled private has_discussions has_downloads has_pages has_projects has_wiki", False),
        "has_issues": True,
        "pushed_at": TIME,
        "name": repo.name.partition("/")[2],
        "full_name": repo.name,
        "owner": account(api, repo.owner, repo.organization),
        "fork": bool(repo.parent),
        "clone_url": repo.url,
        "default_branch": "main",
    }


def full_repository(api, repo, may_push):
    family = each("parent source", repository(api, repo.parent)) if repo.parent else {}
    rights = {"permissions": {"admin": False, "pull": True, "push": may_push}, "has_issues": repo.has_issues}
    return repository(api, repo) | each("network_count subscribers_count", 0) | rights | family


def _item(api, item, kind, links):
    page = "pull" if isinstance(item, Pull) else "issues"
    return {
        **resource(f"{api}/repos/{item.repo.name}/{kind}/{item.number}", links),
        **TIMES,
        **each("assignee milestone", None),
        "html_url": f"{item.repo.url.removesuffix('.git')}/{page}/{item.number}",
        "number": item.number,
        "title": item.title,
        "body": item.body or None,
        "state": item.state,
        "closed_at": TIME if item.state == "closed" else None,
        "user": account(api, item.author),
        "author_association": "NONE",
        "labels": [],
        "locked": False,
    }


def issue(api, item):
    data = _item(api, item, "issues", "comments events labels repository") | {"comments": 0}
    if isinstance(item, Pull):
        data["pull_request"] = each("url html_url diff_url patch_url", data["url"])
    return data


def _side(api, repo, branch, sha):
    owner = account(api, repo.owner, repo.organization)
    return {"label": f"{repo.owner}:{branch}", "ref": branch, "sha": sha, "repo": repository(api, repo), "user": owner}


def listed_pull(api, pull):
    data = _item(api, pull, "pulls", "comments commits diff issue patch review_comment review_comments statuses")
    links = each("comments commits statuses html issue review_comments review_comment self", {"href": data["url"]})
    return data | {
        "_links": links,
        "head": _side(api, pull.fork, pull.branch, pull.head) | ({"repo": None} if pull.fork_deleted else {}),
        "base": _side(api, pull.repo, pull.base, pull.repo.tip(pull.base)),
        "merged_at": TIME if pull.merged else None,
        "merge_commit_sha": pull.merged or "f" * 40,  # Before the merge, it names a test merge.
        "auto_merge": None,
    }


def full_pull(api, pull, mergeable=None):
    return listed_pull(api, pull) | {
        **each("additions changed_files comments commits deletions review_comments", 0),
        "mergeable": mergeable,
        "mergeable_state": {None: "unknown", True: "clean", False: "dirty"}[mergeable],
        "merged": bool(pull.merged),
        "merged_by": None,
        "maintainer_can_modify": pull.maintainer_can_modify,
    }


def changed_file(api, path, hunks):
    links = each("blob_url raw_url contents_url", f"{api}/files")
    facts = {"sha": "f" * 40, "filename": path, "status": "modified"} | each("additions deletions changes", 0)
    return links | facts | ({"patch": hunks} if hunks else {})


def review(api, pull, login, state):
    data = resource(f"{api}/repos/{pull.repo.name}/pulls/{pull.number}/reviews/{login}", "html pull_request")
    return data | {
        "_links": each("html pull_request", {"href": data["url"]}),
        "user": account(api, login),
        "state": state,
        "body": "",
        "commit_id": pull.head,
        "author_association": "MEMBER",
    }


def check_run(api, sha, name, conclusion):
    data = resource(f"{api}/check-runs/{name}", "html details")
    return data | {
        **each("started_at completed_at external_id check_suite app", None),
        "name": name,
        "head_sha": sha,
        "status": "completed" if conclusion else "in_progress",
        "conclusion": conclusion,
        "output": each("title summary text", None) | {"annotations_count": 0, "annotations_url": data["url"]},
        "pull_requests": [],
    }


def combined_status(api, repo, sha, statuses):
    states = set(statuses.values())
    url = f"{api}/repos/{repo.name}/commits/{sha}"
    return {
        "state": "failure" if states & {"error", "failure"} else "success" if states == {"success"} else "pending",
        "sha": sha,
        "total_count": len(statuses),
        "statuses": [
            resource(f"{url}/{name}", "avatar target") | TIMES | {"context": name, "state": state, "description": None}
            for name, state in statuses.items()
        ],
        "repository": repository(api, repo),
        "commit_url": url,
        "url": f"{url}/status",
    }
