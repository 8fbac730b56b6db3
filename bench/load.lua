-- For wrk: requests the paths listed in a file, and ends with one line of JSON.
local requests = {}

function init(args)
    wrk.headers["Accept"] = os.getenv("BENCH_ACCEPT")
    if os.getenv("BENCH_AUTHORIZATION") ~= "" then
        wrk.headers["Authorization"] = os.getenv("BENCH_AUTHORIZATION")
    end
    for path in io.lines(args[1]) do
        requests[#requests + 1] = wrk.format("GET", path)
    end
end

function request()
    return requests[math.random(#requests)]
end

function done(summary, latency)
    local e = summary.errors
    print(string.format('{"requests": %d, "microseconds": %d, "p99": %d, "errors": %d}',
        summary.requests, summary.duration, latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout))
end
