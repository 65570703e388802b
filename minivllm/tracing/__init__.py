"""Where a request's time goes. Timelines, Perfetto files and OpenTelemetry spans all show this."""
