_target_: decodelab.Greedy
