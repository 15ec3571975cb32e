"""This hub's membership of its pool: the connection to a coordinator, and the leader election.

`Coordinators` follows one coordinator's view of the pool. In each round, `Membership` gives that view and the
link's state to `Election`, carries out the step that it returns, and reports to the coordinator. `mirrors` reads the
outcome, to choose each mirror's source and to publish while this hub leads.

- `coordinators`: chooses a coordinator, fails over, and holds the latest view.
- `membership`: acquires, renews and releases the lease, and sends this hub's reports.
- `election`: the pure state machine that decides those steps.
- `lifeline`: the leader's connection whose end tells the coordinator that this process has died.
- `facts`: the snapshot of the pool from which a mirror's source is chosen.
- `embedded`: runs a coordinator in the hub's own process.
- `relay`: reaches the cloud through a neighbour while this hub's link is down.
"""
