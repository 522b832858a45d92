-- A point select under a lock that is held outside any transaction.

sysbench.cmdline.options = { table_size = { "Number of rows", 1 } }

function thread_init()
   connection = sysbench.sql.driver():connect()
end

function event()
   local id = sysbench.rand.default(1, sysbench.opt.table_size)
   connection:query("SELECT GET_LOCK('one', 60)")
   connection:query("SELECT c FROM sbtest1 WHERE id = " .. id)
   connection:query("SELECT RELEASE_LOCK('one')")
end
