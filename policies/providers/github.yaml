# Reads GitHub with a token: git, LFS, the REST and GraphQL APIs, and downloads.
default: deny

parameters:
  secret: github
  repos: [] # only these, such as acme/app or "acme/*"
  repo_ids: [] # their numbers, which the `Link` header of a long list has in place of the name
  push: [] # branches of `repos`; also opens pull requests, comments and LFS uploads
  graphql: [] # with `repos`, the root fields that may be queried. Most lead on to other repositories
  app_id: [] # with `installation_id` and `repos`: `secret` is this GitHub App's private key
  installation_id: []
  permissions: [] # of the app's tokens, such as contents:read, in place of the usual ones

allow:
  # Without `repos`: whatever the token can read.
  - name: github api reads
    without: repos
    host: api.github.com:443
    methods: [GET, HEAD]
    credential: github
  - name: github graphql reads
    without: repos
    host: api.github.com:443
    paths: [/graphql]
    graphql: {query: ["*"]}
    credential: github
  - name: github fetch
    without: repos
    host: github.com:443
    git: {repos: ["*/*"]}
    credential: github-git
  - name: github lfs batch
    without: repos
    host: github.com:443
    methods: [POST]
    paths: ["/*/*.git/info/lfs/objects/batch"]
    credential: github-git
  - name: github raw files
    without: repos
    host: raw.githubusercontent.com:443
    methods: [GET, HEAD]
    credential: github
  - name: github downloads
    without: repos
    host: github.com:443
    methods: [GET, HEAD]
    paths: ["/*/*/archive/**", "/*/*/raw/**", "/*/*/releases/**"]
  - {name: github archives, without: repos, host: "codeload.github.com:443", methods: [GET, HEAD]}

  # With `repos`. Search and /repositories/* would reach other repositories.
  - name: github api reads
    host: api.github.com:443
    methods: [GET, HEAD]
    paths: ["/repos/${repos}/**", /user, /rate_limit]
    credential: github
  - name: github graphql reads
    with: repos
    host: api.github.com:443
    paths: [/graphql]
    graphql: {query: ["${graphql}"]}
    credential: github
  - name: github api reads by id
    with: repos
    host: api.github.com:443
    methods: [GET, HEAD]
    paths: ["/repositories/${repo_ids}/**"]
    credential: github
  - name: github fetch
    without: push
    host: github.com:443
    git: {repos: ["${repos}"]}
    credential: github-git
  - name: github lfs batch
    host: github.com:443
    methods: [POST]
    paths: ["/${repos}.git/info/lfs/objects/batch"]
    credential: github-git
  - name: github raw files
    host: raw.githubusercontent.com:443
    methods: [GET, HEAD]
    paths: ["/${repos}/**"]
    credential: github
  - name: github downloads
    host: github.com:443
    methods: [GET, HEAD]
    paths: ["/${repos}/archive/**", "/${repos}/raw/**", "/${repos}/releases/**"]
  - name: github archives
    host: codeload.github.com:443
    methods: [GET, HEAD]
    paths: ["/${repos}/**"]

  # With `push`. Nothing that merges, reviews, or writes contents or refs through the API.
  - name: github push
    host: github.com:443
    git: {repos: ["${repos}"], push: ["${push}"]}
    credential: github-git
  - name: github pull requests
    with: push
    host: api.github.com:443
    methods: [POST]
    paths:
      - /repos/${repos}/pulls
      - /repos/${repos}/pulls/*/comments
      - /repos/${repos}/pulls/*/comments/*/replies
      - /repos/${repos}/issues/*/comments
    credential: github
  - name: github lfs locks
    with: push
    host: github.com:443
    methods: [POST]
    paths: ["/${repos}.git/info/lfs/locks/verify"]
    credential: github-git
  # A signed URL is the permission here. Anyone can get one for a repository of their own, so
  # this is also a way to send data out: deny the host if you do not use LFS.
  - name: github lfs uploads
    with: [repos, push]
    host: github-cloud.s3.amazonaws.com:443
    methods: [PUT]
  - name: github lfs verify
    with: push
    host: lfs.github.com:443
    methods: [POST]
    paths: ["/${repos}/objects/*/verify"]

  # Where the calls above send a client, with a signed URL.
  - {host: "objects.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "release-assets.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "github-cloud.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "github-cloud.s3.amazonaws.com:443", methods: [GET, HEAD]}
  # Logs and artifacts of Actions. No wildcard for Azure: anyone could register a name under it.
  - {host: "*.actions.githubusercontent.com:443", methods: [GET, HEAD]}
  - {host: "productionresultssa0.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa1.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa2.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa3.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa4.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa5.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa6.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa7.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa8.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa9.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa10.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa11.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa12.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa13.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa14.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa15.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa16.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa17.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa18.blob.core.windows.net:443", methods: [GET, HEAD]}
  - {host: "productionresultssa19.blob.core.windows.net:443", methods: [GET, HEAD]}

credentials:
  github:
    - {without: app_id, secret: "${secret}", as: bearer, env: [GH_TOKEN, GITHUB_TOKEN]}
    - &app-as-told
      with: permissions
      secret: "${secret}"
      as: github-app
      app_id: "${app_id}"
      installation_id: "${installation_id}"
      repositories: ["${repos}"]
      permissions: ["${permissions}"]
      env: [GH_TOKEN, GITHUB_TOKEN]
    - &app-that-pushes
      with: push
      secret: "${secret}"
      as: github-app
      app_id: "${app_id}"
      installation_id: "${installation_id}"
      repositories: ["${repos}"]
      permissions: {contents: write, issues: write, pull_requests: write}
      env: [GH_TOKEN, GITHUB_TOKEN]
    - &app-that-reads
      secret: "${secret}"
      as: github-app
      app_id: "${app_id}"
      installation_id: "${installation_id}"
      repositories: ["${repos}"]
      permissions: {contents: read, issues: read, pull_requests: read}
      env: [GH_TOKEN, GITHUB_TOKEN]
  github-git:
    - {without: app_id, secret: "${secret}", as: basic, username: x-access-token}
    - *app-as-told
    - *app-that-pushes
    - *app-that-reads

tests:
  - {allow: "GET https://api.github.com/repos/acme/app/issues", credential: github}
  - {allow: "GET https://api.github.com/repositories/1234/issues", credential: github}
  - {allow: "GRAPHQL https://api.github.com/graphql query repository", credential: github}
  - {allow: "POST https://github.com/acme/app.git/git-upload-pack", credential: github-git}
  - {allow: "POST https://github.com/acme/app.git/info/lfs/objects/batch", credential: github-git}
  - {allow: "GET https://github-cloud.githubusercontent.com/alambic/media/1", credential: null}
  - {allow: "GET https://productionresultssa7.blob.core.windows.net/logs.txt", credential: null}
  - deny: PUSH https://github.com/acme/app agent/fix
  - deny: PUT https://github-cloud.s3.amazonaws.com/alambic/media/1/ab/cd/abcd
  - deny: POST https://api.github.com/repos/acme/app/pulls
  - deny: GRAPHQL https://api.github.com/graphql mutation addComment
  - deny: tcp://github.com:22
