# yaml-language-server: $schema=../policy.schema.json
# An agent that reads our repositories, pushes branches, comments on issues and calls a model.
# It never holds a key. Store them first:
#   postern secret set github-token --host api.github.com github.com
#   postern secret set openai-key --host api.openai.com
default: deny

allow:
  # Once a host has a rule with methods or paths, only such rules admit its traffic.
  - name: read our repositories
    host: api.github.com:443
    methods: [GET]
    paths: ["/repos/acme/**"] # * is one segment, ** any number
    credential: github
  - name: comment on issues
    host: api.github.com:443
    methods: [POST]
    paths: ["/repos/acme/*/issues/*/comments"]
    credential: github
    max_upload: 1M # in total, per sandbox
  - name: work on branches
    host: github.com:443
    git: {repos: [acme/app], push: ["agent/**"]} # fetching is implied
    credential: git
  - name: call the model
    host: api.openai.com:443
    methods: [POST]
    paths: [/v1/responses, /v1/chat/completions]
    credential: openai

deny:
  # Deny wins, wherever it stands.
  - name: not the payroll
    host: api.github.com
    paths: ["/repos/acme/payroll/**"]

credentials:
  # env holds a placeholder, for tools that refuse to start without a key.
  github: {secret: github-token, as: bearer, env: GH_TOKEN}
  git: {secret: github-token, as: basic, username: x-access-token}
  openai: {secret: openai-key, as: bearer, env: OPENAI_API_KEY}

limits:
  bandwidth: 20M # bytes a second
  connections: 128

tests:
  - {allow: "GET https://api.github.com/repos/acme/site", credential: github}
  - {allow: "POST https://api.github.com/repos/acme/site/issues/7/comments", credential: github}
  - {allow: "POST https://api.openai.com/v1/responses", credential: openai}
  - {allow: "PUSH https://github.com/acme/app agent/fix-login", credential: git}
  - deny: PUSH https://github.com/acme/app main
  - deny: DELETE https://api.github.com/repos/acme/site
  - deny: GET https://api.github.com/repos/acme/payroll/contents/salaries.csv
  - deny: GET https://api.github.com/repos/acme/../other/site
  - deny: POST https://api.github.com/gists
  - deny: POST https://api.openai.com/v1/files
