def test_a_note_cannot_steer_the_terminal(command):
    status, printed = command("parity.limit=0", "data.limit=1", 'data.template="\x1b[2J\\n{prompt}"')
    assert status == 0
    assert r"note: the template \x1b[2J\n{prompt} holds a backslash" in printed
