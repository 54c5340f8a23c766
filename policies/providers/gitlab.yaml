# Reads GitLab with a token: git, LFS and the REST API.
# No GraphQL, whose reads and writes look alike, and which would reach past `repos`.
default: deny

parameters:
  secret: gitlab
  host: gitlab.com
  repos: [] # only these, such as acme/app or "acme/*"
  repo_ids: [] # their numbers, for clients that go by those once they know them
  push: [] # branches of `repos`; also opens merge requests and LFS uploads
  comment: [] # projects whose merge requests may be commented on; see the rule

allow:
  # Without `repos`: whatever the token can read through the API, and public clones. Git takes
  # the token in another form, and "**" would overlap the API's paths.
  - name: gitlab api reads
    without: repos
    host: "${host}:443"
    methods: [GET, HEAD]
    paths: ["/api/v4/**"]
    credential: gitlab
  - {name: gitlab public clones, without: repos, host: "${host}:443", git: {repos: ["**"]}}
  # The answer holds a short-lived LFS token, which the guest sees and sends for each object.
  - name: gitlab lfs batch
    without: repos
    host: "${host}:443"
    methods: [POST]
    paths: ["/**/*.git/info/lfs/objects/batch"]
    credential: gitlab-git
  - name: gitlab lfs downloads
    without: repos
    host: "${host}:443"
    methods: [GET]
    paths: ["/**/*.git/gitlab-lfs/objects/*"]

  # With `repos`. Search, groups and /projects/* would reach other projects.
  - name: gitlab api reads
    host: "${host}:443"
    methods: [GET, HEAD]
    paths: ["/api/v4/projects/${repos:encoded}/**", /api/v4/user, /api/v4/version]
    credential: gitlab
  - name: gitlab api reads by id
    with: repos
    host: "${host}:443"
    methods: [GET, HEAD]
    paths: ["/api/v4/projects/${repo_ids}/**"]
    credential: gitlab
  - name: gitlab fetch
    without: push
    host: "${host}:443"
    git: {repos: ["${repos}"]}
    credential: gitlab-git
  - name: gitlab lfs batch
    host: "${host}:443"
    methods: [POST]
    paths: ["/${repos}.git/info/lfs/objects/batch"]
    credential: gitlab-git
  - name: gitlab lfs downloads
    host: "${host}:443"
    methods: [GET]
    paths: ["/${repos}.git/gitlab-lfs/objects/*"]

  # With `push`. Nothing that merges, rebases, or writes commits or branches through the API.
  - name: gitlab push
    host: "${host}:443"
    git: {repos: ["${repos}"], push: ["${push}"]}
    credential: gitlab-git
  - name: gitlab merge requests
    with: push
    host: "${host}:443"
    methods: [POST]
    paths: ["/api/v4/projects/${repos:encoded}/merge_requests"]
    credential: gitlab
  - name: gitlab merge requests by id
    with: [repos, push]
    host: "${host}:443"
    methods: [POST]
    paths: ["/api/v4/projects/${repo_ids}/merge_requests"]
    credential: gitlab
  - name: gitlab lfs locks
    with: push
    host: "${host}:443"
    methods: [POST]
    paths: ["/${repos}.git/info/lfs/locks/verify"]
    credential: gitlab-git
  - name: gitlab lfs uploads
    with: push
    host: "${host}:443"
    methods: [PUT]
    paths: ["/${repos}.git/gitlab-lfs/objects/*/*"]

  # Not part of `push`: GitLab obeys /merge and /rebase in a comment, and so writes any branch
  # that the token may.
  - name: gitlab comments
    host: "${host}:443"
    methods: [POST]
    paths:
      - /api/v4/projects/${comment:encoded}/merge_requests/*/notes
      - /api/v4/projects/${comment:encoded}/merge_requests/*/discussions
      - /api/v4/projects/${comment:encoded}/merge_requests/*/discussions/*/notes
    credential: gitlab

credentials:
  gitlab: {secret: "${secret}", as: bearer, form_field: private_token, env: [GITLAB_TOKEN, GITLAB_PRIVATE_TOKEN]}
  gitlab-git: {secret: "${secret}", as: basic, username: oauth2}

tests:
  - {allow: "GET https://gitlab.com/api/v4/projects/acme%2Fapp/issues", credential: gitlab}
  - {allow: "POST https://gitlab.com/acme/team/app.git/git-upload-pack", credential: null}
  - {allow: "POST https://gitlab.com/acme/app.git/info/lfs/objects/batch", credential: gitlab-git}
  - allow: GET https://gitlab.com/acme/app.git/gitlab-lfs/objects/abcd
  - deny: PUSH https://gitlab.com/acme/app agent/fix
  - deny: PUT https://gitlab.com/acme/app.git/gitlab-lfs/objects/abcd/12
  - deny: POST https://gitlab.com/api/v4/projects/acme%2Fapp/merge_requests
  - deny: POST https://gitlab.com/api/graphql
