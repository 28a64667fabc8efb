"""Another engine as the backend.

`backend` checks a request and makes it a `Ticket`: a `Relay` for a chat or a completion, or a
`Passthrough` for a route that only the engine knows. `dispatcher` runs the ticket's attempts at the
engine that `router` chooses. `fleet` keeps each `Engine` running.
"""
