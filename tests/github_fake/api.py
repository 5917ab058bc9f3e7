"""The REST routes, with the rules and oddities of GitHub's own."""

import re
from urllib.parse import urlencode

from support import git

from github_fake import replies
from github_fake.state import Pull

REPO = "/repos/{owner}/{repo}"
ROUTES = {}


class Refusal(Exception):
    def __init__(self, status, message, **error):
        self.status = status
        self.body = {"message": message, "documentation_url": "https://docs.github.com/rest"}
        if error:
            self.body["errors"] = [{"code": "custom", **error}]


def invalid(why=None, **error):
    refusal = Refusal(422, "Validation Failed", resource="PullRequest", **error)
    if why:
        refusal.body["errors"][0]["message"] = why
    return refusal


def route(verb, template):
    def register(handler):
        ROUTES[verb, template] = handler
        return handler

    return register


def find_route(verb, path):
    """The path's template in GitHub's description, and the values in it."""
    for known, template in ROUTES:
        if known == verb and (match := re.fullmatch(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", template), path)):
            return template, match.groupdict()
    raise AssertionError(f"the fake has no route for {verb} {path}")


class Call:
    """One request. Handlers return the reply's body, and may add to `headers`."""

    def __init__(self, hub, token, path, values, query, body):
        self.hub, self.api, self.token = hub, hub.api_url, token
        self.path, self.values, self.query, self.body = path, values, query, body
        self.headers = {}

    @property
    def repo(self):
        if not (repo := self.hub.repositories.get(f"{self.values['owner']}/{self.values['repo']}".lower())):
            raise Refusal(404, "Not Found")
        return repo

    def item(self, key, kind=object):
        number, items = int(self.values[key]), self.repo.items
        if not 0 < number <= len(items) or not isinstance(items[number - 1], kind):
            raise Refusal(404, "Not Found")
        return items[number - 1]

    def writer(self):
        if not self.token:
            raise Refusal(401, "Requires authentication")
        if not self.hub.may_write(self.token) or not (self.token.login or self.hub.may_push(self.token, self.repo)):
            raise Refusal(403, "Resource not accessible by integration")
        if len(self.body.get("body") or "") > 65_536:
            raise invalid("body is too long (maximum is 65536 characters)")
        if len(self.body.get("title", "")) > 256:
            raise invalid("title is too long (maximum is 256 characters)")
        return self.token.login or "github-actions[bot]"

    def listed(self, items):
        state = self.query.get("state", "open")
        items = [item for item in items if state in ("all", item.state)]
        return self.page(items if self.query.get("direction") == "asc" else items[::-1])

    def page(self, items):
        size, page = min(int(self.query.get("per_page", 30)), 100), int(self.query.get("page", 1))
        if page * size < len(items):
            self.headers["Link"] = f'<{self.api}{self.path}?{urlencode(self.query | {"page": page + 1})}>; rel="next"'
        return items[(page - 1) * size : page * size]

    def edit(self, item):
        self.writer()
        for name in self.body.keys() & {"title", "body", "state"}:
            setattr(item, name, self.body[name])
        return item


@route("GET", "/user")
def get_user(call):
    if not call.token:
        raise Refusal(401, "Requires authentication")
    if not call.token.login:
        raise Refusal(403, "Resource not accessible by integration")
    return replies.profile(call.api, call.token.login)


@route("GET", REPO)
def get_repository(call):
    return replies.full_repository(call.api, call.repo, call.hub.may_push(call.token, call.repo))


@route("GET", REPO + "/pulls")
def list_pulls(call):
    pulls = call.repo.pulls
    owner, colon, branch = call.query.get("head", "").partition(":")
    if colon:  # A bare branch name filters nothing.
        pulls = [pull for pull in pulls if (pull.fork.owner.lower(), pull.branch) == (owner.lower(), branch)]
    return [replies.listed_pull(call.api, pull) for pull in call.listed(pulls)]


@route("POST", REPO + "/pulls")
def create_pull(call):
    author, repo, body = call.writer(), call.repo, call.body
    owner, _, branch = body["head"].rpartition(":")
    family = [repo, *(other for other in call.hub.repositories.values() if other.parent is repo)]
    forks = [fork for fork in family if fork.owner == (owner or repo.owner)]
    fork = next((fork for fork in forks if body.get("head_repo", fork.name) == fork.name), None)
    if not fork or not fork.tip(branch):
        raise invalid(field="head", code="invalid")
    if not repo.tip(body["base"]):
        raise invalid(field="base", code="invalid")
    if any((pull.fork, pull.branch, pull.state) == (fork, branch, "open") for pull in repo.pulls):
        raise invalid(f"A pull request already exists for {body['head']}.")
    modify = body.get("maintainer_can_modify", True)
    if modify and fork.organization and fork is not repo:
        raise invalid("fork_collab Fork collab can't be granted by someone without permission")
    shared = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(repo.path / "objects")}
    common = git(fork.path, "merge-base", fork.tip(branch), repo.tip(body["base"]), check=False, **shared)
    if not common:
        raise invalid(f"The {body['head']} branch has no history in common with {body['base']}")
    if common == fork.tip(branch):
        raise invalid(f"No commits between {body['base']} and {body['head']}")
    pull = repo.add_pull(fork, branch, body["title"], body.get("body"), author, body["base"])
    pull.maintainer_can_modify = modify
    return replies.full_pull(call.api, pull)


@route("GET", REPO + "/pulls/{pull_number}")
def get_pull(call):
    pull = call.item("pull_number", Pull)
    return replies.full_pull(call.api, pull, bool(pull.merged_tree()) if pull.state == "open" else None)


@route("PATCH", REPO + "/pulls/{pull_number}")
def update_pull(call):
    return replies.full_pull(call.api, call.edit(call.item("pull_number", Pull)))


@route("GET", REPO + "/pulls/{pull_number}/reviews")
def list_reviews(call):
    pull = call.item("pull_number", Pull)
    return [replies.review(call.api, pull, *review) for review in call.page(pull.reviews)]


@route("GET", REPO + "/pulls/{pull_number}/files")
def list_files(call):
    pull = call.item("pull_number", Pull)
    return [replies.changed_file(call.api, *file) for file in call.page(pull.files())]


def _on_commit(call, kind):
    pulls = [pull for pull in call.repo.pulls if getattr(pull, kind) and pull.head == call.values["ref"]]
    return getattr(pulls[0], kind) if pulls else {}


@route("GET", REPO + "/commits/{ref}/check-runs")
def list_check_runs(call):
    checks = list(_on_commit(call, "checks").items())
    runs = [replies.check_run(call.api, call.values["ref"], *check) for check in call.page(checks)]
    return {"total_count": len(checks), "check_runs": runs}


@route("GET", REPO + "/commits/{ref}/status")
def get_status(call):
    return replies.combined_status(call.api, call.repo, call.values["ref"], _on_commit(call, "statuses"))


@route("GET", REPO + "/issues")
def list_issues(call):
    return [replies.issue(call.api, item) for item in call.listed(call.repo.items)]  # pull requests too


@route("POST", REPO + "/issues")
def create_issue(call):
    if not call.repo.has_issues:
        raise Refusal(410, "Issues has been disabled in this repository.")
    return replies.issue(call.api, call.repo.add_issue(call.body["title"], call.body.get("body"), call.writer()))


@route("PATCH", REPO + "/issues/{issue_number}")
def update_issue(call):
    return replies.issue(call.api, call.edit(call.item("issue_number")))
