from github_fake.fixture import hub  # noqa: F401
