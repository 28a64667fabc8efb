from vlserve.supervisor.blame import MAX_LONE_FAULTS, MAX_RESTARTS, RESTART_WINDOW, Blame


def raised(blame, sites, now=0, cause="RuntimeError"):
    return blame.fault(now, sites, cause, outside=False, in_step=True)


def killed(blame, sites, now=0):
    return blame.fault(now, sites, "SIGKILL", outside=True, in_step=True)


def test_a_second_fault_alone_at_the_same_tokens_accuses_and_frees_the_neighbours():
    blame = Blame()
    assert raised(blame, {1: (9, 10), 2: (0, 5)}) is None
    assert blame.isolated(1) and blame.isolated(2)
    assert raised(blame, {2: (0, 5)}) == 2
    blame.convict(2)
    assert not blame.isolated(1)


def test_a_different_fault_is_not_the_same_one_coming_back():
    blame = Blame()
    raised(blame, {1: (9, 10), 2: (0, 5)})
    assert raised(blame, {1: (0, 10)}, cause="SIGSEGV") is None


def test_a_kill_accuses_only_when_it_strikes_a_lone_request_twice():
    blame = Blame()
    killed(blame, {1: (9, 10), 2: (0, 5)})
    assert killed(blame, {1: (0, 10)}) is None
    assert killed(blame, {1: (0, 10)}) == 1


def test_a_long_request_outlives_any_number_of_kills_while_it_advances():
    blame = Blame()
    for position in range(10, 200, 10):
        assert killed(blame, {1: (position, position + 1)}) is None
        assert blame.advanced(1, position + 1)


def test_a_request_that_fails_at_a_new_place_each_time_is_accused_in_the_end():
    blame = Blame()
    verdicts = [raised(blame, {1: (i * 10, i * 10 + 1)}) for i in range(MAX_LONE_FAULTS)]
    assert verdicts == [None] * (MAX_LONE_FAULTS - 1) + [1]


def test_the_lone_fault_that_would_accuse_can_only_strike_a_request_that_runs_isolated():
    blame = Blame()
    for count in range(1, MAX_LONE_FAULTS):
        raised(blame, {1: (count * 10, count * 10 + 1)})
        blame.advanced(1, count * 10 + 1)
        assert blame.isolated(1) == (count == MAX_LONE_FAULTS - 1)


def test_a_pair_that_fails_twice_stays_isolated():
    blame = Blame()
    for position, stays_isolated in ((5, False), (9, True)):
        raised(blame, dict.fromkeys((1, 2), (position, position + 1)))
        blame.advanced(1, position + 1)
        assert blame.isolated(1) == stays_isolated


def test_only_recent_unexplained_restarts_count():
    blame = Blame()
    for _ in range(MAX_RESTARTS):
        killed(blame, {})
    assert not blame.too_many_restarts()
    killed(blame, {})
    assert blame.too_many_restarts()
    killed(blame, {}, now=RESTART_WINDOW + 1)
    assert not blame.too_many_restarts()


def test_no_client_can_use_up_the_restarts():
    blame = Blame()
    for seq in range(0, 40 * MAX_RESTARTS, 4):
        killed(blame, {seq: (0, 5)})  # convicted
        blame.convict(killed(blame, {seq: (0, 5)}))
        blame.forget(seq)
        killed(blame, {seq + 1: (0, 5)})  # leaves before its trial
        blame.forget(seq + 1)
        raised(blame, {seq + 2: (0, 5), seq + 3: (0, 5)})  # a pair, each harmless alone
        for harmless in (seq + 2, seq + 3):
            blame.advanced(harmless, 5)
            blame.forget(harmless)
        assert not blame.too_many_restarts()


def test_requests_that_met_unrelated_kills_share_steps_again():
    blame = Blame()
    for position in range(10, 200, 10):
        killed(blame, dict.fromkeys((1, 2), (position, position + 1)))
        killed(blame, {3: (position, position + 1)})
        for seq in (1, 2, 3):
            assert blame.isolated(seq)
            assert blame.advanced(seq, position + 1) and not blame.isolated(seq)


def test_a_pair_that_is_killed_whenever_it_shares_a_step_stays_apart_for_ever_longer():
    blame, kills = Blame(), 0
    for position in range(1000):
        if not blame.isolated(1):
            kills += 1
            killed(blame, dict.fromkeys((1, 2), (position, position + 1)))
        for seq in (1, 2):
            blame.advanced(seq, position + 1)
    assert kills <= 6


def test_restarts_between_which_clients_are_served_do_not_count():
    blame = Blame()
    for _ in range(3 * MAX_RESTARTS):
        blame.served()
        killed(blame, {})
        assert not blame.too_many_restarts()
