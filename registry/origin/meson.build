origin_needs = [config]

origin = declare_dependency(
  dependencies: origin_needs,
  link_with: static_library('origin',
    'peer/broadcast.c', 'peer/message.c', 'peer/peers.c', 'peer/tracker.c', 'peer_origin.c',
    'origin.c', 'upstream_origin.c',
    'upstream/call.c', 'upstream/challenge.c', 'upstream/credentials.c', 'upstream/head.c',
    'upstream/health.c', 'upstream/login.c', 'upstream/login_backoff.c', 'upstream/rate_limit.c',
    'upstream/reply.c', 'upstream/request.c', 'upstream/send.c', 'upstream/stream.c',
    'upstream/session.c', 'upstream/tokens.c', 'upstream/upstream.c',
    dependencies: origin_needs,
  ),
)
