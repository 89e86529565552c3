select name, cancelled, seats
from lost_seats
join raw_airlines using (carrier)
order by cancelled desc, name
limit 3
