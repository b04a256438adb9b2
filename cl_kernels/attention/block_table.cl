// Brings the device's copy of a block table up to date. A work-item applies one change: (index, block).

kernel void apply_changes(global int *table, global const int2 *changes) {
    int2 change = changes[get_global_id(0)];
    table[change.x] = change.y;
}
