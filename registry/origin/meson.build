origin_needs = [config, dependency('expat')]

origin = declare_dependency(
  dependencies: origin_needs,
  link_with: static_library('origin',
    'peer/broadcast.c', 'peer/message.c', 'peer/peers.c', 'peer/tracker.c', 'peer_origin.c',
    'origin.c', 'upstream_origin.c',
    's3/credentials.c', 's3/errors.c', 's3/multipart.c', 's3/objects.c', 's3/request.c',
    's3/sign.c', 's3/xml.c',
    'upstream/call.c', 'upstream/challenge.c', 'upstream/credentials.c', 'upstream/head.c',
    'upstream/health.c', 'upstream/login.c', 'upstream/login_backoff.c', 'upstream/rate_limit.c',
    'upstream/reply.c', 'upstream/request.c', 'upstream/send.c', 'upstream/stream.c',
    'upstream/session.c', 'upstream/tokens.c', 'upstream/upstream.c',
    dependencies: origin_needs,
  ),
)
