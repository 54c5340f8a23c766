# yaml-language-server: $schema=../policy.schema.json
# An agent that calls a model, works on branches and reports in Slack. Store the keys first:
#   postern secret set anthropic
#   postern secret set github
#   postern secret set work-gitlab --host git.example.com
#   postern secret set slack
#   postern secret set slack-app --host slack.com
default: deny

providers:
  anthropic: {}
  github: {repos: [acme/app, acme/site], repo_ids: ["1234"], push: ["agent/**"]}
  gitlab: {secret: work-gitlab, host: git.example.com, repos: [acme/team/app], push: ["agent/**"]}
  slack: {app_secret: slack-app}

allow:
  # Your own rules may use a provider's credential.
  - name: file issues
    host: api.github.com:443
    methods: [POST]
    paths: [/repos/acme/app/issues]
    credential: github

tests:
  - {allow: "POST https://api.anthropic.com/v1/messages", credential: anthropic}
  - {allow: "POST https://api.github.com/repos/acme/app/issues", credential: github}

  # `repos` leaves no way round to another repository.
  - {allow: "GET https://api.github.com/repos/acme/site/pulls", credential: github}
  - {allow: "GET https://api.github.com/repositories/1234/pulls", credential: github}
  - deny: GET https://api.github.com/repos/acme/payroll
  - deny: GET https://api.github.com/repositories/5678/pulls
  - deny: GET https://api.github.com/search/code
  - deny: POST https://api.github.com/graphql
  - deny: POST https://github.com/acme/payroll.git/git-upload-pack
  - deny: POST https://github.com/acme/payroll.git/info/lfs/objects/batch
  - deny: GET https://raw.githubusercontent.com/acme/payroll/main/salaries.csv
  - {allow: "GET https://git.example.com/api/v4/projects/acme%2Fteam%2Fapp/issues", credential: gitlab}
  - deny: GET https://git.example.com/api/v4/projects/acme%2Fteam%2Fpayroll
  - deny: GET https://git.example.com/api/v4/projects/5678
  - deny: GET https://git.example.com/api/v4/search
  - deny: GET https://gitlab.com/api/v4/user

  # `push` leaves no way round to another branch.
  - {allow: "PUSH https://github.com/acme/app agent/fix", credential: github-git}
  - {allow: "POST https://api.github.com/repos/acme/app/pulls", credential: github}
  - {allow: "POST https://api.github.com/repos/acme/app/issues/7/comments", credential: github}
  - {allow: "PUT https://github-cloud.s3.amazonaws.com/alambic/media/1", credential: null}
  - {allow: "POST https://lfs.github.com/acme/app/objects/abcd/verify", credential: null}
  - deny: PUSH https://github.com/acme/app main
  - deny: PUT https://api.github.com/repos/acme/app/pulls/7/merge
  - deny: PUT https://api.github.com/repos/acme/app/contents/README.md
  - deny: POST https://api.github.com/repos/acme/app/git/refs
  - {allow: "PUSH https://git.example.com/acme/team/app agent/fix", credential: gitlab-git}
  - allow: POST https://git.example.com/api/v4/projects/acme%2Fteam%2Fapp/merge_requests
  - allow: PUT https://git.example.com/acme/team/app.git/gitlab-lfs/objects/abcd/12
  - deny: PUSH https://git.example.com/acme/team/app main
  - deny: POST https://git.example.com/api/v4/projects/acme%2Fteam%2Fapp/repository/commits
  - deny: POST https://git.example.com/api/v4/projects/acme%2Fteam%2Fapp/merge_requests/7/notes

  # Each of Slack's tokens goes only to its own calls.
  - {allow: "POST https://slack.com/api/chat.postMessage", credential: slack}
  - {allow: "POST https://slack.com/api/apps.connections.open", credential: slack-app}
  - {allow: "GET https://wss-primary.slack.com/link/", credential: null}
