# A Slack bot that reads and posts messages and files. No administration, invitations,
# public links, webhooks, or calls that issue or revoke tokens.
default: deny

parameters:
  secret: slack # the bot token
  app_secret: [] # the secret that holds an app-level token, for Socket Mode

allow:
  - name: slack web api
    host: slack.com:443
    methods: [GET, POST]
    paths:
      - /api/api.test
      - /api/auth.test
      - /api/assistant.*
      - /api/bookmarks.*
      - /api/bots.info
      - /api/chat.*
      - /api/conversations.history
      - /api/conversations.info
      - /api/conversations.join
      - /api/conversations.leave
      - /api/conversations.list
      - /api/conversations.mark
      - /api/conversations.members
      - /api/conversations.open
      - /api/conversations.replies
      - /api/emoji.list
      - /api/files.completeUploadExternal
      - /api/files.getUploadURLExternal
      - /api/files.info
      - /api/files.list
      - /api/functions.complete*
      - /api/pins.*
      - /api/reactions.*
      - /api/team.info
      - /api/usergroups.list
      - /api/usergroups.users.list
      - /api/users.conversations
      - /api/users.getPresence
      - /api/users.info
      - /api/users.list
      - /api/users.lookupByEmail
      - /api/users.profile.get
      - /api/views.*
    credential: slack
  - name: slack downloads
    host: files.slack.com:443
    methods: [GET, HEAD]
    paths: ["/files-pri/**", "/files-tmb/**"]
    credential: slack
  # The URL is the permission. Anyone's workspace can issue one, so this is also a way to send
  # data out: deny these paths if the bot uploads nothing.
  - {name: slack uploads, host: "files.slack.com:443", methods: [POST], paths: ["/upload/**"]}
  - name: slack socket mode
    with: app_secret
    host: slack.com:443
    methods: [POST]
    paths: [/api/apps.connections.open]
    credential: slack-app
  # Likewise, a socket's URL holds a ticket, which may be that of anyone's app.
  - {with: app_secret, host: "wss-primary.slack.com:443", methods: [GET]}
  - {with: app_secret, host: "wss-backup.slack.com:443", methods: [GET]}

credentials:
  # Bolt tells a bot's token by its prefix, and the SDKs may repeat a token in the form.
  slack:
    secret: "${secret}"
    as: bearer
    form_field: token
    env: SLACK_BOT_TOKEN
    placeholder: xoxb-dummy
  slack-app:
    secret: "${app_secret}"
    as: bearer
    form_field: token
    env: SLACK_APP_TOKEN
    placeholder: xapp-dummy

tests:
  - {allow: "POST https://slack.com/api/auth.test", credential: slack}
  - {allow: "POST https://slack.com/api/chat.postMessage", credential: slack}
  - {allow: "GET https://files.slack.com/files-pri/T1-F1/a.png", credential: slack}
  - {allow: "POST https://files.slack.com/upload/v1/abcd", credential: null}
  - deny: POST https://slack.com/api/admin.users.invite
  - deny: POST https://slack.com/api/conversations.inviteShared
  - deny: POST https://slack.com/api/files.sharedPublicURL
  - deny: POST https://slack.com/api/oauth.v2.access
  - deny: POST https://slack.com/api/apps.connections.open
  - deny: POST https://hooks.slack.com/services/T1/B1/abcd
